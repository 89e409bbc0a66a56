"""Doctor's dry run of a model, without the rest of its report."""


def estimate_model(name, dtype, max_model_len, flags=()):
    """`flags` are any further flags of `vllm serve`."""
    # These import vLLM, which a module should not pay for until one of its tests runs.
    from backend_plugin.host.startup.dry_run import estimate_arguments, refusals_of
    from backend_plugin.host.startup.serve_command import parse_serve_command

    words = [name, f"--dtype={dtype}", f"--max-model-len={max_model_len}", *flags]
    command = parse_serve_command(words)
    assert not list(command.server_problems())
    with refusals_of(name):
        return estimate_arguments(command.engine_arguments())
