# The least that `sandbox.kind: kubernetes` needs, and an account that has it. See docs/sandboxes.md.
# Whoever holds this Role can run pods in the namespace, so give the sandboxes one of their own.
apiVersion: v1
kind: ServiceAccount
metadata: {name: longrein}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: longrein}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, watch, delete]
  # A WebSocket is opened with `get`, and Kubernetes 1.35 and later ask for `create` as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  # One Job, which runs nothing, owns all the pods. Its deadline removes them if the trainer is gone.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: longrein}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: longrein}
subjects:
  - {kind: ServiceAccount, name: longrein}
