"""Seeing a plan: a page, a Perfetto trace and plots."""

from laplacer.report.report import Report

__all__ = ["Report"]
