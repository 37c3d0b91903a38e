apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: llm-gateway
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-http-version: "1.1"
    # max_request_bytes.
    nginx.ingress.kubernetes.io/proxy-body-size: 64m
    # A request that does not stream is silent up to idle_timeout.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "610"
    # Another pod is tried when one cannot be reached. A POST that was sent is never repeated.
    nginx.ingress.kubernetes.io/proxy-next-upstream: error timeout
spec:
  ingressClassName: nginx
  tls:
    - hosts: [llm.example.com]
      secretName: llm-gateway-tls
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: llm-gateway
                port: { name: http }
