from xrt.lab import outcomes


def diagnose(lab, weights):
    found = [outcomes.mismatch_finding(lab, t, t.failing_case) for t in lab.trials if t.failing_case]
    return weights + found + [outcomes.stop_finding(t, t.stopping_case) for t in lab.trials if t.stopping_case]
