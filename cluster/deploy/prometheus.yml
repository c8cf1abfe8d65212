# Scrapes every node of a Ray cluster. `simyard monitor` fills in the address and the token's file.
# Ray's own generated config sends no token, so it is refused.
global:
  scrape_interval: 5s
scrape_configs:
  - job_name: ray
    authorization:
      type: Bearer
      credentials_file: /etc/ray/auth_token
    http_sd_configs:
      - url: http://127.0.0.1:8265/api/prometheus/sd
        refresh_interval: 5s
        # Prometheus 2.42 has no default type here.
        authorization:
          type: Bearer
          credentials_file: /etc/ray/auth_token
