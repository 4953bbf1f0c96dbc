#!/bin/sh
# One step of an agent with no task memory code. Only its base URL points to the proxy.
#
#   atmem-sdk proxy --upstream https://api.openai.com/v1 --db tasks.db
#   sh examples/proxy_step.sh http://127.0.0.1:8484/t/march/v1 MODEL
#   atmem-sdk tasks show march --db tasks.db
curl --silent --show-error --fail-with-body "$1/chat/completions" \
  --header "Authorization: Bearer $OPENAI_API_KEY" --json @- <<JSON
{"model": "$2", "messages": [
  {"role": "system", "content": "You pay the bills in an inbox. Reply with your next action."},
  {"role": "user", "content": "The inbox shows Acme 12.50 and Bolt 8.00, and goes on below."}]}
JSON
