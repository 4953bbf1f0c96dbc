"""The regex substitutions that are applied to the manual's code blocks before they run."""

import re

SIZE_REDUCTIONS = {
    # Models with random weights, which a test saves under these names.
    r"HuggingFaceTB/SmolLM2-135M-Instruct": "tiny-text",
    r"Qwen/Qwen3-VL-\dB-Instruct": "tiny-vl",
    r"train check": r"\g<0> --tiny --steps 1",
    r"train ablation": r"\g<0> --seeds 1 --config tiny.toml",
    r"synth --out \S+(?= |\n)(?! --add| --env)": r"\g<0> --episodes 2 --level V1",
    r"--coordinates thousandths": r"\g<0> --max-side 128",
    r"--episodes 200": "--episodes 10",
    r"--episodes 50": "--episodes 1",
    r"eval (?=--model \S+ --base(?!.*--env)|--suite)": "eval --family SmsDavidTodoToTasks ",
    r"--seeds (10|20|3)\b": "--seeds 2",
    r"--max-tokens 128": "--max-tokens 4",
    r"(?m)^iterations = \d+": "iterations = 1",
    r"(?m)^groups = \d+": "groups = 1",
    r"(?m)^group_size = \d+": "group_size = 2",
    r"max_reply_tokens = 128": "max_reply_tokens = 8",
    r"(?m)^parallel = \d+": "max_reply_tokens = 8\n[settings]\nmax_steps = 2",
}
LOCAL_OVERRIDES = {
    r"--nproc-per-node 8": "--nproc-per-node 2 --standalone --local-addr 127.0.0.1",
    # Like a public address, `--allow-host` makes the proxy require a token.
    r"--host 0\.0\.0\.0": "--host 127.0.0.1 --allow-host proxy.test",
    r"/data/tasks\.db": "tasks.db",
}
PLACEHOLDER_VALUES = {
    r"your-agent": """sh -c 'sh examples/proxy_step.sh "$OPENAI_BASE_URL" MODEL'""",
    # The only task of the fake emulators.
    r"(android-world|mobile-world):(ContactsAddContact|TASK)": r"\1:AddTask",
}
SUBSTITUTIONS = SIZE_REDUCTIONS | LOCAL_OVERRIDES | PLACEHOLDER_VALUES

# Each server command gets `--port 0`, and its real address replaces these documented addresses.
SERVER_ADDRESSES = {
    "atmem-sdk serve": ["127.0.0.1:8383"],
    "atmem-sdk proxy": ["127.0.0.1:8484", "10.0.0.5:8484"],
    "atmem-sdk phone": [],
    "transformers serve": ["127.0.0.1:8000"],
    "tensorboard": [],
}
MODEL_HOSTS = ["localhost:8000", "api.openai.com"]
_URL_PATTERN = re.compile(r"(\w+)://(\w+@)?([^/\s\"',]+)")


def apply_substitutions(text, hosts):
    """Apply `SUBSTITUTIONS`, and replace the host of each URL with its address in `hosts`."""

    def rewrite_url(match):
        scheme, user, host = match.groups("")
        assert host in hosts, f"No test server is registered for the host {host}."
        return f"{scheme.replace('https', 'http')}://{user}{hosts[host]}"

    for pattern, replacement in SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    return _URL_PATTERN.sub(rewrite_url, text)
