"""Plots and HTML pages that show a fit or a sweep, made from its result alone."""

from dkm.report.gallery import plot
from dkm.report.pages import notebook_html, report_html, write_report

__all__ = ["notebook_html", "plot", "report_html", "write_report"]
