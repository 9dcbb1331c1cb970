require ["vnd.dovecot.pipe", "copy", "imapsieve", "environment", "variables"];

# Deleting junk moves it to the wastebasket, which does not make it ham.
if environment :matches "imap.mailbox" ["*Trash*", "*Deleted*", "*Bin", "*Junk*", "*Spam*"] {
  stop;
}
if environment :matches "imap.user" "*" {
  pipe :copy "accfilter-learn" ["--ham", "--user=${1}"];
}
