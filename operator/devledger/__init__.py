"""Which physical device each Kubernetes pod has, and what ran on it before."""
