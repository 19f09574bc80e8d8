"""Simulators with an unobserved confounder and known policy values."""

from confsens.datasets.autism import autism
from confsens.datasets.compounding import compounding
from confsens.datasets.icu import icu
from confsens.datasets.sepsis import sepsis
from confsens.datasets.simulation import Simulation

__all__ = ["Simulation", "autism", "compounding", "icu", "sepsis"]
