"""Formulas that are smooth as a whole, though one of their ops is not. Only derivatives change."""
