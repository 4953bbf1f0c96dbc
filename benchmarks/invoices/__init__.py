"""A real model pays a list of invoices under each condition, and is scored from the ledger.

Run it with `python -m benchmarks.invoices --base-url URL --model NAME`.
"""
