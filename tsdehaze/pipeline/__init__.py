"""The steps that all jobs share: context, preflight, plan, provenance, report and cluster."""
