service_name: web
version: 1.0.0
concurrency_limit: 64
tools:
  - tool_id: web.read
    name: Read
    description: Give the number back, over HTTP.
    group: bench
    effect: read
    type: http
    method: POST
    endpoint: /read
    parameters: [{name: "n", type: integer, required: true}]
    returns: [{name: "n", type: integer}]
  - &export
    tool_id: web.export
    name: Export
    description: Return 50 MB of records.
    group: bench
    effect: read
    type: http
    method: GET
    endpoint: /export
    returns:
      type: object
      properties:
        rows: {type: array, items: {type: object, properties: {id: {type: integer}, note: {}, amount: {}, tags: {}}}}
  - <<: *export
    tool_id: web.archive
    name: Archive
    effect: write
    method: POST
