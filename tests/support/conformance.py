from backend_plugin.conformance.suite import all_cases, run_case


def conformance_failures(device):
    return {
        (case.op, case.name, dtype): outcome.detail
        for case in all_cases(device.capabilities)
        for dtype in device.capabilities.dtypes
        if not (outcome := run_case(case, device, dtype)).passed
    }
