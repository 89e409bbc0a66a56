from habana_frameworks import calls


def mark_step(device_str="", sync=False):
    calls["mark_step"] += 1
