apiVersion: apps/v1
kind: Deployment
metadata:
  name: underseal-relay
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: underseal-relay
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: underseal-relay
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 10 seconds for the load balancer to stop sending, then 25 to drain.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      nodeSelector:
        kubernetes.io/arch: amd64
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: underseal-relay
      containers:
        - name: relay
          image: localhost/underseal-relay
          args: [--config, /etc/underseal/relay.toml]
          ports:
            - name: metrics
              containerPort: 9464
          # One worker uses one core at most.
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # Slow to act, since a restart cuts every stream.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep:
                seconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/underseal
              readOnly: true
        # As in compose/relay. The image's stop signal lets streams finish.
        - name: front
          image: haproxy:lts
          # Its report of a stall or a crash names a client's address, so only the check may print.
          command:
            - sh
            - -c
            - haproxy -c -f "$0" && exec haproxy -W -db -f "$0" >/dev/null 2>&1
            - /etc/underseal/haproxy.cfg
          env:
            - {name: RELAY_ADDRESS, value: "127.0.0.1:8080"}
            - {name: OPENSSL_CONF, value: /etc/underseal/openssl.cnf}
          ports:
            - name: https
              containerPort: 8443
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          lifecycle:
            preStop:
              sleep:
                seconds: 10
          securityContext:
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/underseal
              readOnly: true
      volumes:
        - name: config
          projected:
            defaultMode: 288  # r--r-----
            sources:
              - configMap:
                  name: underseal-relay
              - secret:
                  name: underseal-relay-tls
                  items:
                    - {key: tls.crt, path: relay.crt}
                    - {key: tls.key, path: relay.key}
              - secret:
                  name: underseal-relay-credential
---
apiVersion: v1
kind: Service
metadata:
  name: underseal-relay
spec:
  type: LoadBalancer
  # The rate limit needs the client's own address.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: underseal-relay
  ports:
    - name: https
      port: 443
      targetPort: https
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: underseal-relay
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: underseal-relay
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: relay
        target: {type: Utilization, averageUtilization: 60}
    - type: ContainerResource
      containerResource:
        name: cpu
        container: front
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    # A pod that leaves cuts the streams that outlast its drain, so few do, and late.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: underseal-relay
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: underseal-relay
