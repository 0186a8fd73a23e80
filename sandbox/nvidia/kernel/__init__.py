"""The process that plays NVIDIA's kernel module, and does the work of the driver's libraries and programs."""
