"""Rerun the papers on LLM metacognition with any model and data set."""

__version__ = "0.2.0"

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.moved import OldPaths

sys.meta_path.append(OldPaths())

if TYPE_CHECKING:
    from .automeco.parts.lenses import mira
    from .automeco.parts.scoring import score_steps
    from .confidence.parts.acting import load_threshold
    from .core.errors import MetacogError
    from .answers.grading import grade
    from .data.problems import load_problems
    from .evidence.compare import compare
    from .evidence.opening import load_report
    from .evidence.sweep import sweep
    from .models.loading import load_model
    from .sampling.parts.estimator import pass_at_k
    from .skillmix.parts.bound import competence_bound
    from .stats.power import questions_needed

# Each name is imported on first use, so that importing the package is instant.
_HOMES = {
    "MetacogError": "core.errors",
    "compare": "evidence.compare",
    "competence_bound": "skillmix.parts.bound",
    "grade": "answers.grading",
    "load_model": "models.loading",
    "load_problems": "data.problems",
    "load_report": "evidence.opening",
    "load_threshold": "confidence.parts.acting",
    "mira": "automeco.parts.lenses",
    "pass_at_k": "sampling.parts.estimator",
    "questions_needed": "stats.power",
    "score_steps": "automeco.parts.scoring",
    "sweep": "evidence.sweep",
}
__all__ = [
    "MetacogError",
    "compare",
    "competence_bound",
    "grade",
    "load_model",
    "load_problems",
    "load_report",
    "load_threshold",
    "mira",
    "pass_at_k",
    "questions_needed",
    "score_steps",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
