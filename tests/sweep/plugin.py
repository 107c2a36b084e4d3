"""The options that size a sweep, and the count of what it reached."""

from collections import Counter

from cases import KERNEL_NAMES


def pytest_addoption(parser):
    parser.addoption("--problems", type=int, default=200, help="how many random problems each sweep draws per device")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first random problem")


def pytest_generate_tests(metafunc):
    if "problem_seed" in metafunc.fixturenames:
        first, count = (metafunc.config.getoption(name) for name in ("first_seed", "problems"))
        metafunc.parametrize("problem_seed", range(first, first + count))


def pytest_terminal_summary(terminalreporter):
    """A test's recorded properties also arrive from xdist's workers."""
    records = [dict(report.user_properties) for report in terminalreporter.getreports("passed")]
    served = Counter((record["kernel"], record["is_split"]) for record in records if "is_split" in record)
    refused = Counter(record["refused_by"] for record in records if "refused_by" in record)
    if served:
        terminalreporter.section(f"{served.total()} random problems passed")
        reached = {name for name, _ in served}
        names = ["cpu"] * ("cpu" in reached) + (list(KERNEL_NAMES) if reached != {"cpu"} else [])
        for name in names:
            terminalreporter.line(f"{name:12}{served[name, True]:6} split{served[name, False]:6} unsplit")
    if refused:
        terminalreporter.section(f"{refused.total()} corrupted calls were refused")
        terminalreporter.line(", ".join(f"{count} by {place}" for place, count in sorted(refused.items())))
