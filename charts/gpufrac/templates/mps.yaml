{{- $nodes := include "gpufrac.nodes" . | fromYaml }}
{{- $earlier := include "gpufrac.keepsEarlierMps" . }}
{{- $args := list "mps"
  (print "--driver-root=" (include "gpufrac.underHost" $nodes.driverRoot))
}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpufrac.metadata" (list $ "mps") | nindent 2 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpufrac.metadata" (list $ "mps") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpufrac.selector" "mps" | nindent 6 }}
  # Replacing a pod ends the GPU work of every sm-sharing container on its node.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      {{- include "gpufrac.podMetadata" (list $ "mps") | nindent 6 }}
    spec:
      {{- include "gpufrac.pod" (list $ "mps") | nindent 6 }}
      {{- include "gpufrac.nodePod" . | nindent 6 }}
      automountServiceAccountToken: {{ $nodes.drainOnDriverUpgrade }}
      containers:
      - {{ include "gpufrac.container" (list $ "mps") | indent 8 | trim }}
        {{- include "gpufrac.nodeContainer" . | nindent 8 }}
        {{- include "gpufrac.args" (concat $args .Values.mps.extraArgs) | nindent 8 }}
        # `gpufrac mps --check`, without starting Python each time. There is no liveness probe, because the
        # supervisor restarts a daemon that stops answering.
        readinessProbe:
          exec:
            command: [sh, -c, "cd /run/gpufrac/mps && ! cat failure 2>/dev/null && test -S supervisor.sock"]
          periodSeconds: 5
          timeoutSeconds: 5
        volumeMounts:
        {{- include "gpufrac.nodeMounts" . | nindent 8 }}
        {{- if not $earlier }}
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        {{- end }}
        - {name: shm, mountPath: /dev/shm}
      volumes:
      {{- include "gpufrac.nodeVolumes" . | nindent 6 }}
      {{- if not $earlier }}
      - name: cgroups
        hostPath: {path: /sys/fs/cgroup, type: Directory}
      {{- end }}
      # Its size bounds MPS's page-locked memory, and before r615 the clients must have the same one.
      - name: shm
        hostPath: {path: /dev/shm/gpufrac-mps, type: DirectoryOrCreate}
