"""The attacks and baselines of *Shedding Light on VLN Robustness* (arXiv 2511.13132)."""
