import os
import subprocess
import sys
from pathlib import Path


def test_the_decoding_kernels_store_the_new_token_and_equal_plain_attention():
    # Triton chooses its CPU interpreter when it is imported, so this needs a new process.
    script = Path(__file__).with_name("decode_attention_interpreted.py")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    process = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
