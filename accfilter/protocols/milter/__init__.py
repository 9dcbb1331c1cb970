"""The milter protocol, version 6, as Postfix and Sendmail speak it."""
