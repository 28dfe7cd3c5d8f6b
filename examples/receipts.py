import json
import os
import sqlite3
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request, urlopen

from standardwebhooks import Webhook

db = sqlite3.connect("app.db", isolation_level=None)
db.executescript("""
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS messages (id, phone);
    CREATE TABLE IF NOT EXISTS callbacks (id, timestamp, status, waspy_id);
    CREATE TABLE IF NOT EXISTS webhooks (waspy_id PRIMARY KEY, status);
    CREATE VIEW IF NOT EXISTS statuses AS
        SELECT phone, coalesce(w.status, c.status, 'queued') AS status FROM messages m
        LEFT JOIN (SELECT *, max(timestamp) FROM callbacks GROUP BY id) c USING (id)
        LEFT JOIN webhooks w ON w.waspy_id = coalesce(c.waspy_id, m.id);
""")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/callback":
            event = Webhook(os.environ["CALLBACK_SECRET"]).verify(body, dict(self.headers))
            row = (event["data"]["id"], event["timestamp"], event["data"]["status"], event["data"]["waspyId"])
            db.execute("INSERT INTO callbacks VALUES (?, ?, ?, ?)", row)
        else:
            db.execute("REPLACE INTO webhooks VALUES (:id, :status)", json.loads(body)["data"])
        self.send_response(204)
        self.end_headers()


if sys.argv[1] == "serve":
    HTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
else:  # send: one JSON message on each line of the file
    headers = {"Authorization": f"Bearer {os.environ['WASPY_KEY']}", "Content-Type": "application/json"}
    with open(sys.argv[2], "rb") as lines:
        for line in lines:
            data = json.load(urlopen(Request(f"{os.environ['WASPY_URL']}/messages", line, headers)))["data"]
            db.execute("INSERT INTO messages VALUES (?, ?)", (data["id"], json.loads(line)["to"]))
