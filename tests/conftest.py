import os

# Triton reads this as it is imported, which torch may do in any test.
os.environ["TRITON_INTERPRET"] = "1"
# Tests run several models in one process, and OpenMP threads that spin would starve each other.
os.environ["OMP_NUM_THREADS"] = "1"
