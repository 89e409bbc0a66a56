"""Times our paged attention against vLLM's CPU op, in turns, beside the machine's limits."""

from benchmarks.attention_cases import CASES
from benchmarks.comparison import compare

if __name__ == "__main__":
    compare(__doc__, "benchmarks.attention_contender", CASES)
