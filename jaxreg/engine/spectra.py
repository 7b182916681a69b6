"""A fold's axes, by the fastest route that keeps enough digits."""

from functools import cached_property

import numpy as np

from jaxreg.design.axes import are_empty
from jaxreg.design.budget import careful_bytes
from jaxreg.design.kernel import Kernel
from jaxreg.design.moments import moments
from jaxreg.design.orthogonal import orthogonal_spectrum
from jaxreg.design.passes import Data
from jaxreg.design.spectral import Axes, GramSpectrum, Spectrum, middle
from jaxreg.engine.problem import Problem
from jaxreg.runtime.arrays import Host

# Past this ratio between their variances, a kernel has few digits of the quieter of two columns.
DROWNED = 1e8


class Spectra:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.design = problem, problem.design

    @cached_property
    def _kernel(self) -> Kernel:
        factor, kept = self.problem.factor(self.problem.weight), self.problem.kernels
        kept = [] if kept is None else kept
        if not (kept and np.array_equal(kept[0].factor, factor)):
            kept.clear()
            kept.append(Kernel(self.design, factor))
        return kept[0]

    def fast(self, weights: list[Host], grams: list[Host | None], lams: Host) -> list[Axes | None]:
        """From each fold's Gram matrix, or for wide data its kernel. They suit these λ best."""
        problem, design = self.problem, self.design
        if not problem.wide:
            factors = list(map(problem.factor, weights, grams))
        elif problem.standardize:
            factors = list(problem.factors(np.stack(weights)))
        else:
            shared = self._kernel

        hosts = problem.hosts
        weights = list(map(hosts.gather, weights)) if problem.wide else weights

        def one(i: int) -> Axes | None:
            if (gram := grams[i]) is None:
                kernel = Kernel(design, factors[i]) if problem.standardize else shared
                return kernel.spectrum(weights[i])
            anchor = np.clip(middle(gram, factors[i]), lams.min(), lams.max())
            axes = GramSpectrum(design, gram, factors[i], anchor)
            return axes if np.isfinite(axes.spread).all() else None

        with np.errstate(all="ignore"):
            return design.layout.map(one, range(len(weights)), exchanges=problem.wide)

    def careful(self, weight: Host) -> Spectrum:
        if self.problem.is_kernel:
            raise ValueError(
                "The kernel is singular to rounding, so this needs a larger λ, and more than one "
                "sample on which the kernel is not 0."
            )
        what = "X is too ill-conditioned for the fast route at this λ, and the careful route"
        shape = self.design.occupied.shape
        size = careful_bytes(shape) + 8 * min(shape) * (self.design.shape[1] - shape[1])
        self.problem.budget.memory.require(size, what, "or λ")
        return orthogonal_spectrum(self.design, weight, self.problem.factor(weight))

    def hides_axes(self, axes: Axes, weight: Host) -> bool:
        """Whether the fast route's rounding may hide an axis that the data has."""
        if not (unresolved := ~(axes.inexact_axes() < 1e-2)).any():
            return False
        if isinstance(axes, Spectrum):
            return not are_empty(Data(self.design), weight, axes.basis[:, unresolved])
        # Equal rows leave a kernel such axes too, but only a far louder column drowns others.
        seen = (axes.factor > 0) & (self.design.widen(self.design.spread) > 0)
        return bool(seen.any() and axes.factor[seen].max() > DROWNED * axes.factor[seen].min())

    def trusted(self, weight: Host, lams: Host, tol: float) -> Axes:
        """Axes in which the Hessian of least squares is right to `tol` at these λ."""
        gram = None
        if not self.problem.wide:
            cells, no_y = [np.flatnonzero(weight)], lambda rows: np.zeros((0, len(rows)))
            gram = moments(self.design, no_y, weight, cells)[0].gram
        (axes,) = self.fast([weight], [gram], lams)
        with np.errstate(all="ignore"):
            return axes if axes and axes.inexact(lams).max() <= tol else self.careful(weight)
