"""Where a program's time goes, and what a card could do at best. docs/profiling.md is the manual."""

from wholeprog.analysis.cost import Advice, Estimate, Work, advise, estimate, figures
from wholeprog.analysis.profiles import Profile
from wholeprog.analysis.recording import profile
from wholeprog.analysis.residency import Occupancy, occupancy
from wholeprog.analysis.timings import Row
from wholeprog.figures import Figures

__all__ = [
    "Advice",
    "Estimate",
    "Figures",
    "Occupancy",
    "Profile",
    "Row",
    "Work",
    "advise",
    "estimate",
    "figures",
    "occupancy",
    "profile",
]
