# Who rayjob.yaml's pods are. Give both the client id of a managed identity that is Storage Blob Data Contributor of the
# output's container, and federate that identity with each. KubeRay adds the autoscaler's rights to the head's.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prestomap-head
  annotations:
    azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prestomap-worker
  annotations:
    azure.workload.identity/client-id: 00000000-0000-0000-0000-000000000000
