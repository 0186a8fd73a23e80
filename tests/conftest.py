"""Settings for the whole suite."""

from hypothesis import HealthCheck, settings

# The same examples on every run and every machine, however slow.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
