#include "shmem/bootstrap/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *mw_address_ip(const mw_address *address, size_t *bytes)
{
    bool v4 = address->any.sa_family == AF_INET;
    *bytes = v4 ? sizeof address->v4.sin_addr : sizeof address->v6.sin6_addr;
    return v4 ? (void *)&address->v4.sin_addr : (void *)&address->v6.sin6_addr;
}

void mw_address_set_port(mw_address *address, int port)
{
    *(address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port) =
        htons((uint16_t)port);
}

int mw_address_port(const mw_address *address)
{
    return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port : address->v6.sin6_port);
}

bool mw_address_is_loopback(const mw_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return address->any.sa_family == AF_UNIX || IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

const char *mw_address_text(const mw_address *address, char text[MW_ADDRESS_TEXT_BYTES])
{
    if (address->any.sa_family == AF_UNIX)
        return "its socket on this host";
    char ip[INET6_ADDRSTRLEN] = "";
    size_t bytes = 0;
    inet_ntop(address->any.sa_family, mw_address_ip(address, &bytes), ip, sizeof ip);
    snprintf(text, MW_ADDRESS_TEXT_BYTES, address->any.sa_family == AF_INET ? "%s:%d" : "[%s]:%d",
             ip, mw_address_port(address));
    return text;
}

/* False for an address that an id cannot carry. */
static bool adopt(const struct sockaddr *given, mw_address *address)
{
    if (!given || (given->sa_family != AF_INET && given->sa_family != AF_INET6))
        return false;
    *address = (mw_address){0};
    address->bytes = given->sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
    memcpy(&address->any, given, address->bytes);
    return given->sa_family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

mw_status mw_address_resolve(const char *text, int port, mw_address *address)
{
    const char *start = text;
    const char *colon = strrchr(text, ':');
    size_t length = strlen(text);
    if (*text == '[' && strchr(text, ']')) {
        length = strcspn(++start, "]");
        colon = start[length + 1] ? start + length + 1 : NULL;
    } else if (colon && colon == strchr(text, ':')) {
        length = (size_t)(colon - text);
    } else {
        colon = NULL;
    }
    if (colon) {
        char *end = NULL;
        long number = strtol(colon + 1, &end, 10);
        if (*colon != ':' || *end || number < 1 || number > UINT16_MAX)
            return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" has no port from 1 to 65535", text);
        port = (int)number;
    }
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)length, start);
    struct addrinfo *list = NULL;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &list);
    if (error)
        return mw_fail(MW_ERROR_ARGUMENT, "cannot resolve \"%s\": %s", host, gai_strerror(error));
    /* Hosts may sort the answers differently, so all prefer IPv4. */
    bool found = false;
    for (int pass = 0; pass < 2; pass++)
        for (struct addrinfo *entry = list; entry && !found; entry = entry->ai_next)
            found = (pass || entry->ai_family == AF_INET) && adopt(entry->ai_addr, address);
    freeaddrinfo(list);
    if (!found)
        return mw_fail(MW_ERROR_ARGUMENT, "\"%s\" has only link-local addresses", host);
    mw_address_set_port(address, port);
    return MW_OK;
}

/* Completes a pair of an interface's name and address: from the name, unless that is empty. */
static bool find_interface(char name[IF_NAMESIZE], mw_address *address)
{
    struct ifaddrs *list = NULL;
    if (getifaddrs(&list))
        return false;
    bool found = false;
    for (struct ifaddrs *entry = list; entry && !found; entry = entry->ifa_next) {
        mw_address own;
        size_t bytes = 0;
        if (!adopt(entry->ifa_addr, &own))
            continue;
        const void *ip = mw_address_ip(&own, &bytes);
        if (*name)
            found = strcmp(name, entry->ifa_name) == 0;
        else
            found =
                own.bytes == address->bytes && !memcmp(ip, mw_address_ip(address, &bytes), bytes);
        if (found) {
            snprintf(name, IF_NAMESIZE, "%s", entry->ifa_name);
            *address = own;
        }
    }
    freeifaddrs(list);
    return found;
}

bool mw_address_interface(const mw_address *address, char *name)
{
    mw_address copy = *address;
    *name = '\0';
    return find_interface(name, &copy);
}

mw_status mw_address_of_this_host(const char *text, mw_address *address)
{
    char name[IF_NAMESIZE];
    int length = snprintf(name, sizeof name, "%s", text);
    if (length > 0 && length < IF_NAMESIZE && find_interface(name, address))
        return MW_OK;
    return mw_address_resolve(text, 0, address);
}
