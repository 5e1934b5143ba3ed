"""Everything that talks to the Kubernetes API server.

Connecting:
    kubeconfig      parses a kubeconfig by kubectl's rules
    credentials     finds the cluster, and keeps the token or client certificate current
    logins          runs exec credential plugins and auth providers; `oidc_refresh` serves one of those
    tls, proxies    choose whom to trust and which proxy to use, as kubectl does
    session         the HTTP session that adds the credentials to each request

Reading and writing:
    client          one method for each verb, with objects as plain JSON
    kinds           the kinds that devledger uses, and their URL paths
    errors          the types of failure that a caller can catch
    patches         computes JSON merge patches
    events          posts Kubernetes Events

Building a controller:
    watch           keeps a local store in step with the server; `versioned_watch` first finds the kind's version
    queue           a deduplicating work queue
    retry           the backoff that all of them share
    certificate     the serving certificate of the webhook and of the archive
"""
