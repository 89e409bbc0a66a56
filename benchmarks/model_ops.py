"""Times our linear, recurrent, expert and latent ops against those of vLLM's CPU build."""

from benchmarks.comparison import compare
from benchmarks.model_ops_cases import CASES

if __name__ == "__main__":
    compare(__doc__, "benchmarks.model_ops_contender", CASES)
