global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [../monitoring/alerts.yml]

scrape_configs:
  - job_name: llm-gateway
    static_configs:
      - targets: ["gateway-1:9464", "gateway-2:9464"]
