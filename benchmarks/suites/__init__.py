"""The registry: every suite, with the most important first, so that a run cut short is useful."""

from benchmarks.suites import (
    batches,
    calls,
    figures,
    gpu,
    grids,
    jobs,
    raw_tables,
    real,
    reml,
    streaming,
    tuning,
)

SUITES = {
    suite.name: suite
    for suite in (
        real.SEARCHES,
        batches.BATCHES,
        calls.LOOPS,
        raw_tables.TABLES,
        raw_tables.ADDITIVE,
        reml.REML,
        real.FITS,
        grids.GRIDS,
        jobs.JOBS,
        calls.PREDICT,
        grids.SPARSE,
        grids.AWKWARD,
        streaming.STREAMING,
        tuning.TALL,
        figures.ALO,
        figures.SPECTRA,
        tuning.OVERFITTING,
        grids.SCALING,
        grids.FLOAT32,
        tuning.ENCODING,
        gpu.GPU,
        gpu.H100,
    )
}
