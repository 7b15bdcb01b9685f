"""Presentation of results: terminal tables, Markdown, and self-contained HTML reports with plots."""
