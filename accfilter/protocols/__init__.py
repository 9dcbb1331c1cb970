"""The SMTP proxy, the milter, the policy service and their clients. They decide nothing."""
