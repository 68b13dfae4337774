"""The benchmark of real programs. See README.md in this folder."""


def run(effort):
    # Every driver imports this package, and must not import the harness with it.
    from benchmarks.real import score

    if failed := score.run(score.programs_of("programs"), length=effort / 2):
        raise RuntimeError(f"these programs failed: {' '.join(failed)}")
