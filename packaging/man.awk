# Turns pointsman.toml into its man page, so that the two cannot disagree.
BEGIN {
    printf ".TH POINTSMAN.TOML 5 \"\" \"pointsman %s\"\n.ad l\n.nh\n", version
    print ".SH NAME\npointsman.toml \\- configuration of the pointsman agent"
    print ".SH SYNOPSIS\n/etc/pointsman/pointsman.toml\n.SH DESCRIPTION"
}
{ gsub(/-/, "\\-") }
# In the file a comment comes before its keys, and in a man page after them.
/^#[a-z]/ { keys = keys (keys ? ".TQ\n" : ".TP\n") "\\fB" substr($0, 2) "\\fR\n"; next }
keys { flush() }
/^# / { prose = prose "\\&" substr($0, 3) "\n"; next }
{ flush() }
/^#\[/ { print ".SS " substr($0, 2) }
END {
    flush()
    print ".SH SEE ALSO\n.BR pointsman (1),\n/usr/share/doc/pointsman/docs/reference.md"
}

function flush() {
    if (keys prose) printf "%s%s", (keys ? keys : ".PP\n"), prose
    keys = prose = ""
}
