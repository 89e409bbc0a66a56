#include "low_rank/ops.h"
