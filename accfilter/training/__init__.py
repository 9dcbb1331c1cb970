"""Fitting, calibrating and evaluating models. The only package that imports scikit-learn."""
