"""From a request to a claim's spec, given the `fleet` of GPUs that the pod could land on."""
