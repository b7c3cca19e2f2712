"""Let Hypothesis draw programs, and shrink one that fails."""

import hypothesis

from fuzzing.checks import check
from fuzzing.generator import programs


def campaign(seed, count, cuda=0.0, shrinks=True, only_degenerate=False, check=check):
    """What became of each program, by its source and inputs. Repeats are not run again."""
    outcomes = {}
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks]

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(only_degenerate))
    def run(program):
        if program.inputs and (key := (program.source, *program.inputs)) not in outcomes:
            outcomes[key] = check(program, cuda)

    run()
    return outcomes
