import os

# Triton reads this as it is imported, which torch may do in any test.
os.environ["TRITON_INTERPRET"] = "1"
