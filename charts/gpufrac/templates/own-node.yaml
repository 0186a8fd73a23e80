# RBAC cannot confine an account to one node. A pod's token names its node, so admission can.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufrac-own-node
  labels:
    {{- include "gpufrac.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [resource.k8s.io]
      apiVersions: [v1]
      operations: [CREATE, UPDATE, DELETE]
      resources: [resourceslices, resourceclaims/status]
  matchConditions:
  - name: plugin
    expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpufrac-plugin"
  variables:
  - name: node
    expression: request.userInfo.?extra["authentication.kubernetes.io/node-name"][0].orValue("")
  - name: isSlice
    expression: request.resource.resource == "resourceslices"
  - name: before
    expression: dyn(oldObject)
  - name: after
    expression: dyn(object)
  validations:
  - expression: variables.node != ""
    message: gpufrac's plugin must use the token of its own pod, which names a node
  - expression: >-
      !variables.isSlice || [variables.before, variables.after].all(slice, slice == null ||
      slice.spec.driver == "fractions.dra.internal" && slice.spec.?nodeName.orValue("") == variables.node)
    messageExpression: '"the plugin on " + variables.node + " may change only gpufrac ResourceSlices of that node"'
  - expression: >-
      variables.isSlice || variables.before.?status.allocation.nodeSelector.nodeSelectorTerms.orValue([]).exists(term,
      term.?matchFields.orValue([]).exists(field, field.operator == "In" && variables.node in field.values))
    messageExpression: '"the plugin on " + variables.node + " may report only on claims allocated on that node"'
  - expression: >-
      variables.isSlice || variables.after.?status.allocation == variables.before.?status.allocation &&
      variables.after.?status.reservedFor == variables.before.?status.reservedFor
    message: gpufrac's plugin may not change a claim's allocation or reservations
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufrac-own-node
  labels:
    {{- include "gpufrac.labels" . | nindent 4 }}
spec:
  policyName: gpufrac-own-node
  validationActions: [Deny]
