/*
 * Byte ranges of the files under a URL
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

#include "qemu/osdep.h"
#include <curl/curl.h>
#include <xxhash.h>
#include "qapi/error.h"
#include "qemu/atomic.h"
#include "qemu/cutils.h"
#include "http.h"

#define TIMEOUT_VARIABLE "QEMU_CP_HTTP_TIMEOUT"
#define TIMEOUT_DEFAULT 30
#define TIMEOUT_MAX 86400
#define FIRST_DELAY_US 50000
#define LAST_DELAY_US 2000000
/* Requests that queued behind one that gave up do not retry, for this long. */
#define NO_RETRY_US 200000
#define REDIRECTS_MAX 5
/* Bytes a second below which a transfer counts as stalled. */
#define STALLED_SPEED 1000
/* An error page up to this size is read, which keeps its connection usable. */
#define PAGE_MAX (64 * KiB)
/* Enough for three numbers of 64 bits */
#define RANGE_MAX 80

struct CpHttp {
    /* Constant */
    char *folder; /* with the password, without the query */
    char *query;
    char *shown;
    long timeout; /* seconds */
    struct curl_slist *headers;

    GAsyncQueue *idle; /* of CURL, each with its connection */
    bool answered; /* atomic: the server has answered at least once */
    int64_t no_retry_until; /* atomic */
};

typedef struct Request {
    const char *name;
    void *buf;
    size_t size;
    uint64_t offset;

    /* Of the last attempt */
    CURL *curl;
    size_t received;
    bool aborted; /* by us, since the body is too long */
    int64_t total; /* the file's size, or -1 */
    uint64_t version; /* a hash of its ETag, or 0 */
    char range[RANGE_MAX]; /* its Content-Range */
} Request;

typedef CURLU Url;
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Url, curl_url_cleanup)

/* NULL if @url has no such part. */
static char *url_part(Url *url, CURLUPart part)
{
    char *text = NULL, *copy;

    curl_url_get(url, part, &text, 0);
    copy = g_strdup(text);
    curl_free(text);
    return copy;
}

static char *url_folder(Url *url)
{
    char *text = url_part(url, CURLUPART_URL);

    while (g_str_has_suffix(text, "/")) {
        text[strlen(text) - 1] = '\0';
    }
    return text;
}

/*
 * A password with a '/', '?', '#' or '@' in it would be taken for a host, port
 * or path, and be shown and sent as that.
 */
static bool has_unclear_password(const char *text)
{
    const char *start = strstr(text, "://") + strlen("://");
    const char *at = strrchr(start, '@');

    return at && memchr(start, ':', at - start) &&
           start + strcspn(start, "/?#@") < at;
}

static bool parse_url(CpHttp *http, const char *text, Error **errp)
{
    g_autoptr(Url) url = curl_url();
    CURLUcode code = curl_url_set(url, CURLUPART_URL, text,
                                  CURLU_ALLOW_SPACE | CURLU_URLENCODE);

    /* Do not quote the URL: any of it may be a password. */
    if (code != CURLUE_OK) {
        error_setg(errp, "The store's URL is malformed: %s",
                   curl_url_strerror(code));
        return false;
    }
    if (has_unclear_password(text)) {
        error_setg(errp, "The store's URL is malformed: it is unclear where "
                   "its password ends; write '/', '?' and '#' in a password "
                   "as %%2F, %%3F and %%23, and any other '@' as %%40");
        return false;
    }
    http->query = url_part(url, CURLUPART_QUERY);
    curl_url_set(url, CURLUPART_QUERY, NULL, 0);
    curl_url_set(url, CURLUPART_FRAGMENT, NULL, 0);
    http->folder = url_folder(url);
    curl_url_set(url, CURLUPART_USER, NULL, 0);
    curl_url_set(url, CURLUPART_PASSWORD, NULL, 0);
    http->shown = url_folder(url);
    return true;
}

static bool read_timeout(CpHttp *http, Error **errp)
{
    const char *text = g_getenv(TIMEOUT_VARIABLE);

    http->timeout = TIMEOUT_DEFAULT;
    if (text && *text && (qemu_strtol(text, NULL, 10, &http->timeout) < 0 ||
                          http->timeout < 1 || http->timeout > TIMEOUT_MAX)) {
        error_setg(errp, TIMEOUT_VARIABLE " is '%s'; give 1 to %d seconds",
                   text, TIMEOUT_MAX);
        return false;
    }
    return true;
}

CpHttp *cp_http_new(const char *url, Error **errp)
{
    CURLcode code = curl_global_init(CURL_GLOBAL_DEFAULT);
    g_autoptr(CpHttp) http = NULL;

    if (code != CURLE_OK) {
        error_setg(errp, "Cannot start libcurl: %s", curl_easy_strerror(code));
        return NULL;
    }
    http = g_new0(CpHttp, 1);
    http->idle = g_async_queue_new_full(curl_easy_cleanup);
    /* The files change, so a proxy has to ask the server. */
    http->headers = curl_slist_append(NULL, "Cache-Control: no-cache");
    http->headers = curl_slist_append(http->headers,
                                      "Accept-Encoding: identity");
    return parse_url(http, url, errp) && read_timeout(http, errp)
           ? g_steal_pointer(&http) : NULL;
}

void cp_http_free(CpHttp *http)
{
    g_async_queue_unref(http->idle);
    curl_slist_free_all(http->headers);
    g_free(http->folder);
    g_free(http->query);
    g_free(http->shown);
    g_free(http);
    curl_global_cleanup();
}

const char *cp_http_url(CpHttp *http)
{
    return http->shown;
}

static long status_of(Request *req)
{
    long status = 0;

    curl_easy_getinfo(req->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(char *data, size_t one, size_t size, void *opaque)
{
    Request *req = opaque;
    long status = status_of(req);
    bool is_file = status == 200 || status == 206;
    size_t room = is_file ? req->size : PAGE_MAX;

    /* 200 brings the whole file, which will do only if the range covers it. */
    if (status == 200 && req->offset) {
        room = 0;
    }
    if (req->received + size > room) {
        req->aborted = true;
        return 0;
    }
    if (is_file) {
        memcpy(req->buf + req->received, data, size);
    }
    req->received += size;
    return size;
}

static size_t receive_header(char *data, size_t one, size_t size, void *opaque)
{
    g_autofree char *line = g_strchomp(g_strndup(data, size));
    Request *req = opaque;
    const char *value;

    /* Each redirect has headers of its own. */
    if (g_str_has_prefix(line, "HTTP/")) {
        req->version = 0;
        *req->range = 0;
    } else if (stristart(line, "Content-Range:", &value)) {
        pstrcpy(req->range, sizeof(req->range), g_strchug((char *)value));
    } else if (stristart(line, "ETag:", &value)) {
        g_strchug((char *)value);
        req->version = XXH3_64bits(value, strlen(value));
    }
    return size;
}

static CURL *handle_new(CpHttp *http)
{
    const char *ca_file = g_getenv("CURL_CA_BUNDLE") ?:
                          g_getenv("SSL_CERT_FILE");
    /* A third, so that a stalled attempt leaves time for further ones. */
    long stall_seconds = DIV_ROUND_UP(http->timeout, 3);
    CURL *curl = curl_easy_init();
    bool secure = g_str_has_prefix(http->shown, "https:");

    g_assert(curl);
    /* This holds for redirects too. */
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR,
                     secure ? "https" : "http,https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS,
                     (long)(CURLPROTO_HTTPS | (secure ? 0 : CURLPROTO_HTTP)));
#endif
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)REDIRECTS_MAX);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, stall_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, (long)STALLED_SPEED);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 10 * http->timeout);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)(256 * KiB));
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "qemu-cp");
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, http->headers);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    if (ca_file && *ca_file) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, ca_file);
    }
    return curl;
}

/* Is the answer the range that was asked for, or a first part of it? */
static bool check_range(Request *req)
{
    g_autofree char *range = g_strdup_printf("bytes %" PRIu64 "-%" PRIu64 "/",
                                             req->offset,
                                             req->offset + req->received - 1);
    const char *total;

    if (req->aborted || !req->received ||
        !stristart(req->range, range, &total)) {
        return false;
    }
    return g_str_equal(total, "*") ||
           (qemu_strtoi64(total, NULL, 10, &req->total) == 0 &&
            req->total >= (int64_t)(req->offset + req->received));
}

/* These two return 0 or -errno, which is -EAGAIN if a retry may help. */

static int judge_answer(Request *req, Error **errp)
{
    long status = status_of(req);

    switch (status) {
    case 200:
        if (req->aborted) {
            error_setg(errp, "the server ignores byte ranges; use one that "
                       "serves them, such as nginx");
            return -EIO;
        }
        req->total = req->received;
        return 0;
    case 206:
        if (!check_range(req)) {
            error_setg(errp, "the server sent another range than it was asked "
                       "for");
            return -EIO;
        }
        return 0;
    case 416: /* the range starts past the end */
        req->received = 0;
        req->total = req->offset ? -1 : 0;
        return 0;
    case 401:
    case 403:
        error_setg(errp, "the server denies access (HTTP %ld); check %s",
                   status, status == 401 ? "the URL's user and password"
                                         : "that it may serve the store");
        return -EACCES;
    case 404:
    case 410:
        error_setg(errp, "the server has no such file (HTTP %ld)", status);
        return -ENOENT;
    default:
        error_setg(errp, "the server answers HTTP %ld", status);
        return status == 408 || status == 429 ||
               (status >= 500 && status != 501) ? -EAGAIN : -EIO;
    }
}

static int judge_failure(CpHttp *http, CURLcode code, const char *detail,
                         Error **errp)
{
    /* libcurl quotes a malformed proxy's URL, with its password. */
    detail = *detail && !strchr(detail, '@') ? detail
                                             : curl_easy_strerror(code);

    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
        error_setg(errp, "the server's certificate is not trusted (%s); name "
                   "a private CA's in CURL_CA_BUNDLE", detail);
        return -EIO;
    case CURLE_UNSUPPORTED_PROTOCOL:
        error_setg(errp, "the server speaks, or redirects to, a protocol that "
                   "is not allowed (%s)", detail);
        return -EIO;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
        /* At the first contact, a wrong URL is likelier than a restart. */
        error_setg(errp, "cannot connect to the server (%s)", detail);
        return qatomic_read(&http->answered) ? -EAGAIN : -EIO;
    case CURLE_OPERATION_TIMEDOUT:
        error_setg(errp, "the server does not answer in time (%s)", detail);
        return -EAGAIN;
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
        error_setg(errp, "the connection broke (%s)", detail);
        return -EAGAIN;
    default:
        error_setg(errp, "%s", detail);
        return -EIO;
    }
}

static int attempt(CpHttp *http, Request *req, Error **errp)
{
    g_autofree char *url = g_strconcat(http->folder, "/", req->name,
                                       http->query ? "?" : NULL, http->query,
                                       NULL);
    g_autofree char *range = g_strdup_printf("%" PRIu64 "-%" PRIu64,
                                             req->offset,
                                             req->offset + req->size - 1);
    char detail[CURL_ERROR_SIZE] = "";
    CURLcode code;
    int ret;

    req->curl = g_async_queue_try_pop(http->idle) ?: handle_new(http);
    req->received = 0;
    req->aborted = false;
    req->total = -1;
    curl_easy_setopt(req->curl, CURLOPT_URL, url);
    curl_easy_setopt(req->curl, CURLOPT_RANGE, range);
    curl_easy_setopt(req->curl, CURLOPT_HEADERDATA, req);
    curl_easy_setopt(req->curl, CURLOPT_WRITEDATA, req);
    curl_easy_setopt(req->curl, CURLOPT_ERRORBUFFER, detail);
    code = curl_easy_perform(req->curl);
    curl_easy_setopt(req->curl, CURLOPT_ERRORBUFFER, NULL);

    if (code == CURLE_OK || req->aborted) {
        qatomic_set(&http->answered, true);
        ret = judge_answer(req, errp);
    } else {
        ret = judge_failure(http, code, detail, errp);
    }
    /* The connection that was used last is the least likely to time out. */
    g_async_queue_push_front(http->idle, g_steal_pointer(&req->curl));
    return ret;
}

static int perform(CpHttp *http, Request *req, Error **errp)
{
    ERRP_GUARD();
    bool retry = g_get_monotonic_time() > qatomic_read(&http->no_retry_until);
    int ret = attempt(http, req, errp);
    int64_t deadline = g_get_monotonic_time() +
                       (retry ? http->timeout * G_USEC_PER_SEC : 0);
    int delay = FIRST_DELAY_US;

    for (int attempts = 1; ret == -EAGAIN; attempts++) {
        int64_t now = g_get_monotonic_time();
        /* Random, so that the readers of a cluster do not retry all at once. */
        int64_t pause = g_random_int_range(delay / 2, delay);

        if (now >= deadline) {
            qatomic_set(&http->no_retry_until, now + NO_RETRY_US);
            if (attempts > 1) {
                error_prepend(errp, "after %d attempts, ", attempts);
            }
            return -EIO;
        }
        g_usleep(MIN(pause, deadline - now));
        delay = MIN(2 * delay, LAST_DELAY_US);
        g_clear_pointer(errp, error_free);
        ret = attempt(http, req, errp);
    }
    return ret;
}

/* Unlike HEAD, this works with a URL that is signed for GET. */
int64_t cp_http_size(CpHttp *http, const char *name, Error **errp)
{
    char byte;
    Request req = { name, &byte, 1 };
    int ret = perform(http, &req, errp);

    if (ret == 0 && req.total < 0) {
        error_setg(errp, "the server does not tell its size");
        return -EIO;
    }
    return ret ?: req.total;
}

ssize_t cp_http_read(CpHttp *http, const char *name, void *buf, size_t size,
                     uint64_t offset, uint64_t *version, Error **errp)
{
    size_t done = 0;

    /* A server may send less than it is asked for. */
    while (done < size) {
        Request req = { name, buf + done, size - done, offset + done };
        int ret = perform(http, &req, errp);

        if (ret < 0) {
            return ret;
        }
        *version = !done || *version == req.version ? req.version : 0;
        done += req.received;
        if (!req.received || offset + done == req.total) {
            break;
        }
    }
    return done;
}
