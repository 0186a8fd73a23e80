apiVersion: v1
kind: Namespace
metadata:
  name: gpufrac
  labels:
    # The plugin and the MPS supervisor need the host's processes, cgroups and driver.
    pod-security.kubernetes.io/enforce: privileged
