-- wrk's requests. Arguments: the method; a message's type; the body's size; the number of API keys to rotate.
local method, kind, keys, padding
local count = os.time() % 100000 * 10000000

function init(args)
  method, kind, keys = args[1], args[2], tonumber(args[4])
  padding = string.rep("x", math.max(tonumber(args[3]) - 176, 0))
end

function request()
  count = count + 1
  local headers = { Host = "localhost", Accept = "application/json", ["User-Agent"] = "axios/1.7.9" }
  headers.Authorization = string.format("Bearer wspy_%032d", count % keys)
  if method == "GET" then
    -- Targets are unique, so that the proxy does not coalesce the requests.
    return wrk.format("GET", string.format("%s?page=%d", wrk.path, count), headers)
  end
  -- Recipients are unique, so that the proxy neither orders nor deduplicates the messages.
  headers["Content-Type"] = "application/json"
  local start = '{"phoneNumberId":"phone_1","to":"+1%012d","clientRef":"%013d","type":"%s","%s":{"name":"spring_sale","language":{"code":"es_AR"},"body":"'
  return wrk.format(method, nil, headers, start:format(count, count, kind, kind) .. padding .. '"}}')
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print(summary.requests, failed, summary.duration, latency:percentile(50))
end
