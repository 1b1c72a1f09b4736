apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: pinion
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  supportedModelFormats:
    # Not auto-selected, so that it takes no model from KServe's own runtime for this format.
    - name: huggingface
      version: "1"
      autoSelect: false
  containers:
    - name: kserve-container
      # The image of `nox -s image`. Push it to your registry, and name it here.
      image: pinion-runtime
      args: [serve, /mnt/models, --host, 0.0.0.0, --port, "8080", "--served-model-name={{.Name}}"]
      ports:
        - containerPort: 8080
          protocol: TCP
      # The port opens when the model is loaded. This allows half an hour for that.
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 5
        failureThreshold: 360
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 5
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities:
          drop: [ALL]
      volumeMounts:
        - name: shared-memory
          mountPath: /dev/shm
  volumes:
    # Tensor-parallel ranks outgrow a container's default of 64 MB.
    - name: shared-memory
      emptyDir:
        medium: Memory
