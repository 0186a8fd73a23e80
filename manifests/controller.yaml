apiVersion: v1
kind: Service
metadata:
  name: gpufrac-controller
  namespace: gpufrac
spec:
  # The chart adds a selector. The sandbox, whose controllers are not pods, keeps the EndpointSlice itself.
  ports:
  - {name: https, port: 443, targetPort: 9443}
---
# The controller keeps its certificates here.
apiVersion: v1
kind: Secret
metadata:
  name: gpufrac-controller-tls
  namespace: gpufrac
---
# The controller fills in `webhooks`, here and below.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: fractions-gpufrac
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: fractions-gpufrac
