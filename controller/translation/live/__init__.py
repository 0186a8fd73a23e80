"""Translation in a cluster: the webhooks, and the upkeep of the templates that they make."""
