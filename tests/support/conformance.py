from backend_plugin.conformance.suite import all_cases, run_case


def conformance_failures(device):
    outcomes = [
        ((case.op, case.name, dtype), run_case(case, device, dtype))
        for case in all_cases(device.capabilities)
        for dtype in device.capabilities.dtypes
    ]
    assert outcomes, "the device's capabilities leave no case to run"
    return {key: outcome.detail for key, outcome in outcomes if not outcome.passed}
