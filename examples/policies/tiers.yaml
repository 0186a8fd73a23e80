# Two tenants on the GPU that serves latency-sensitive inference, and eight on the one for batch.
apiVersion: fractions.dra.internal/v1alpha1
kind: SharingPolicy
rules:
- match: {index: 0}
  tier: latency
  modes: [sm-sharing]
  maxShares: 2
  burst: none
- match: {index: 1}
  tier: batch
  modes: [time-slicing]
  maxShares: 8
  timeSlice: long
# Rules that set different fields combine.
- match: {productName: "*H100*"}
  headroom: 2Gi
