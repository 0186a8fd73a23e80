{{- $nodes := include "gpufrac.nodes" . | fromYaml }}
{{- $plugin := .Values.plugin }}
{{- $args := list "plugin"
  (print "--namespace=" .Release.Namespace)
  (print "--log-level=" .Values.logLevel)
  "--policy=/etc/gpufrac/policy.yaml"
  (print "--driver-root=" (include "gpufrac.underHost" $nodes.driverRoot))
  (print "--host-driver-root=" $nodes.driverRoot)
  (print "--nvidia-ctk=" (include "gpufrac.underHost" $nodes.nvidiaCtk))
  (print "--nvidia-cdi-hook=" $nodes.nvidiaCdiHook)
  (print "--kubelet-dir=" $nodes.kubeletDir)
  (print "--cdi-dir=" $nodes.cdiDir)
  "--mps-shm-dir=/dev/shm/gpufrac-mps"
  (print "--fallback-slots=" $plugin.fallbackSlots)
  (print "--health-recovery-seconds=" $plugin.healthRecoverySeconds)
  (print "--idle-after-seconds=" $plugin.idleAfterSeconds)
  (ternary "--time-sliced-burst" "--no-time-sliced-burst" $plugin.timeSlicedBurst)
  (ternary "--restart-evicted" "--no-restart-evicted" $plugin.restartEvicted)
}}
{{- /* Only when it is false: an older image does not know the flag, and --reuse-values leaves the value out. */}}
{{- if eq (toString $plugin.waitForFabric) "false" }}{{ $args = append $args "--no-wait-for-fabric" }}{{ end }}
{{- if $plugin.allowUnenforced }}{{ $args = append $args "--allow-unenforced" }}{{ end }}
{{- if $plugin.mig }}{{ $args = append $args "--mig" }}{{ end }}
{{- with $plugin.cgroupBackend }}{{ $args = append $args (print "--cgroup-backend=" .) }}{{ end }}
{{- with $plugin.applicationXids }}{{ $args = append $args (print "--application-xids=" (join "," .)) }}{{ end }}
{{- $hookDir := $nodes.hookDir | default "" }}
{{- if $hookDir }}
{{- $hookDir = clean $hookDir }}
{{- $args = append $args (print "--hook-dir=" $hookDir) }}
{{- $needed := list "/bin" "/sbin" "/lib" "/lib64" "/usr/bin" "/usr/sbin" "/usr/lib" "/usr/local/bin" "/usr/local/lib"
  "/opt/gpufrac/bin" "/opt/gpufrac/lib" "/etc/gpufrac" "/run/gpufrac" "/tmp" "/host" $nodes.cdiDir
  (print $nodes.kubeletDir "/plugins/fractions.dra.internal") (print $nodes.kubeletDir "/plugins_registry")
}}
{{- range $needed }}
{{- if hasPrefix (print (trimSuffix "/" $hookDir) "/") (print (clean .) "/") }}
{{- fail (printf "nodes.hookDir is mounted at the same path in the plugin's pod, where %s would hide %s. Name a directory for the hook alone, such as /opt/gpufrac-hook." $hookDir .) }}
{{- end }}
{{- end }}
{{- end }}
{{- $ownDir := printf "%s/plugins/fractions.dra.internal" $nodes.kubeletDir | clean | quote }}
{{- $registryDir := printf "%s/plugins_registry" $nodes.kubeletDir | clean | quote }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpufrac.metadata" (list $ "plugin") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpufrac.selector" "plugin" | nindent 6 }}
  # The new pod registers beside the old one, and takes over the node's lock when that one stops.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ $plugin.maxSurge }}
      maxUnavailable: 0
  # Time for the kubelet to find the new pod's socket.
  minReadySeconds: 2
  template:
    metadata:
      {{- include "gpufrac.podMetadata" (list $ "plugin") | nindent 6 }}
    spec:
      {{- include "gpufrac.pod" (list $ "plugin") | nindent 6 }}
      {{- include "gpufrac.nodePod" . | nindent 6 }}
      containers:
      - {{ include "gpufrac.container" (list $ "plugin") | indent 8 | trim }}
        {{- include "gpufrac.nodeContainer" . | nindent 8 }}
        {{- include "gpufrac.args" (concat $args $plugin.extraArgs) | nindent 8 }}
        ports:
        - {name: metrics, containerPort: 9410}
        {{- include "gpufrac.probes" . | nindent 8 }}
        # The kubelet and the runtime are told these paths, so they are the same as on the host.
        volumeMounts:
        {{- include "gpufrac.nodeMounts" . | nindent 8 }}
        - {name: cgroups, mountPath: /sys/fs/cgroup}
        - {name: plugin, mountPath: {{ $ownDir }}}
        - {name: registry, mountPath: {{ $registryDir }}}
        - {name: cdi, mountPath: {{ quote $nodes.cdiDir }}}
        {{- with $hookDir }}
        - {name: hook, mountPath: {{ quote . }}}
        {{- end }}
        - {name: policy, mountPath: /etc/gpufrac, readOnly: true}
      volumes:
      {{- include "gpufrac.nodeVolumes" . | nindent 6 }}
      - name: cgroups
        hostPath: {path: /sys/fs/cgroup, type: Directory}
      - name: plugin
        hostPath: {path: {{ $ownDir }}, type: DirectoryOrCreate}
      - name: registry
        hostPath: {path: {{ $registryDir }}, type: Directory}
      - name: cdi
        hostPath: {path: {{ quote $nodes.cdiDir }}, type: DirectoryOrCreate}
      {{- with $hookDir }}
      - name: hook
        hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
      {{- end }}
      - name: policy
        configMap: {name: gpufrac-policy}
